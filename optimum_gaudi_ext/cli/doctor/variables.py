"""The SDK's environment variables, and names that look like typos for them."""

import difflib
import os

_PREFIXES = ("PT_HPU_", "HABANA_", "HLS_")
# Those that people set by hand. The SDK has some two hundred more, and each release adds some,
# so a name counts as a typo only if it is very near one of these.
_KNOWN = (
    *(
        f"PT_HPU_{name}"
        for name in """
        AUTOCAST_FP32_OPS_LIST AUTOCAST_LOWER_PRECISION_OPS_LIST AUTOLOAD ENABLE_LAZY_COLLECTIVES
        ENABLE_REFINE_DYNAMIC_SHAPES FP8_MINIMIZE_MEMORY GPU_MIGRATION LAZY_ACC_PAR_MODE LAZY_MODE
        MAX_COMPOUND_OP_SIZE MAX_COMPOUND_OP_SIZE_SS MAX_COMPOUND_OP_SYNC METRICS_DUMP_TRIGGERS
        METRICS_FILE METRICS_FILE_FORMAT PLACE_ON_CPU RECIPE_CACHE_CONFIG USE_EAGER_FALLBACK
        WEIGHT_SHARING
        """.split()  # noqa: SIM905
    ),
    *("HABANA_VISIBLE_DEVICES", "HABANA_VISIBLE_MODULES", "HLS_MODULE_ID"),
    "PT_ENABLE_INT64_SUPPORT",
)
_LIKENESS = 0.86


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.upper()))


def meant(name: str) -> str | None:
    """The variable that this name is a typo for."""
    if name in _KNOWN:
        return None
    known = {_letters(variable): variable for variable in _KNOWN}
    close = difflib.get_close_matches(_letters(name), known, n=1, cutoff=_LIKENESS)
    if close:
        return known[close[0]]
    # One word short, as in PT_HPU_LAZY or PT_LAZY_MODE.
    for variable in _KNOWN:
        words = variable.split("_")
        shorter = ("_".join(words[:cut] + words[cut + 1 :]) for cut in range(len(words)))
        if len(words) > 3 and name.upper() in shorter:
            return variable
    return None


def of_interest() -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.upper().startswith(_PREFIXES) or name in _KNOWN or meant(name)
    }
