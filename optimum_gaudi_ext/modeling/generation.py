"""Settings for `generate()` on the HPU."""

from typing import Any

from optimum_gaudi_ext.modeling.introspection import stock_model


def static_cache_settings(model: Any) -> dict[str, Any]:
    """A cache that grows would be a new shape at each token."""
    inner = stock_model(model)
    if inner is None or not inner._can_compile_fullgraph:
        return {}
    settings = inner.generation_config
    chosen = settings.cache_implementation is not None or settings.use_cache is False
    own_cache = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    return {} if chosen or own_cache else {"cache_implementation": "static"}
