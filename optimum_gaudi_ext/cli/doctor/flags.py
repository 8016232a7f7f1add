"""Plans for a command line as the arguments would, but stops short of taking a card."""

from optimum_gaudi_ext.training.arguments import GaudiSeq2SeqTrainingArguments  # isort: skip

import difflib
from dataclasses import dataclass, fields, replace
from typing import Any, NoReturn

from transformers.hf_argparser import HfArgumentParser

from optimum_gaudi_ext.cli.doctor.import_check import ImportCheck
from optimum_gaudi_ext.cli.flags import parse
from optimum_gaudi_ext.finetune.arguments import planned_fields
from optimum_gaudi_ext.finetune.mode import explained
from optimum_gaudi_ext.integrations import optimum_habana
from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.decision import Decision
from optimum_gaudi_ext.planning.inputs import Host, Mode, OpLists, Options
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import Plan, make_plan, named_config, plan_to_data
from optimum_gaudi_ext.planning.speed import Run, SpeedFlags, effective_flags
from optimum_gaudi_ext.training.flags.defaults import Defaults
from optimum_gaudi_ext.training.flags.fields import check_values
from optimum_gaudi_ext.training.flags.options import read_options, recomputes
from optimum_gaudi_ext.training.flags.removed import translate_removed_flags

_LIKENESS = 0.9


class _Fields(GaudiSeq2SeqTrainingArguments):
    def __post_init__(self) -> None:
        """The real one sets up the device."""


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise GaudiError(message)


@dataclass(frozen=True)
class Request:
    arguments: Any
    options: Options
    config: GaudiConfig | None
    notices: list[str]
    mode: Decision[Mode] | None  # What `train` has chosen.

    def plan(self, host: Host, check: ImportCheck) -> Plan:
        check.plan = None
        plan = explained(make_plan(self.options, self.config, host), self.mode)
        check.plan = plan_to_data(plan)
        check.notices = [*self.notices, *plan.notices, *self._unused_speed_flags(plan)]
        return plan

    def _unused_speed_flags(self, plan: Plan) -> list[str]:
        """The model and the launcher are unknown, so they are taken to suit the flags."""
        asked = SpeedFlags.of(self.arguments)
        fuses = asked.attn_implementation is not None or plan.autocast_ops == OpLists()
        run = Run(
            processes=1 if asked.use_compiled_autograd else 2,
            fused_attention=fuses,
            generates=self.arguments.predict_with_generate,
            splits_sequences=self.arguments.context_parallel_size > 1,
            zero3=self.options.deepspeed,
            recomputes=recomputes(self.arguments),
        )
        return effective_flags(asked, plan, self.options, run)[1]


def read_request(flags: list[str], host: Host, check: ImportCheck) -> Request | None:
    try:
        of_train = flags[:1] == ["train"]
        arguments, mode = (
            _parse_train(flags[1:], host) if of_train else (_parse(flags, check), None)
        )
        check_values(arguments)
    except GaudiError as error:
        check.bad_flag = str(error).rstrip(".")
        return None
    notices = translate_removed_flags(arguments, Defaults(arguments))
    options = read_options(arguments)
    if optimum_habana.is_available():  # In its trainer, the Gaudi config beats --optim.
        options = replace(options, chosen_optimizer=None)
    config, config_notices = named_config(options, host)
    return Request(arguments, options, config, [*notices, *config_notices], mode)


def _parse_train(words: list[str], host: Host) -> tuple[Any, Decision[Mode] | None]:
    """With that command's own defaults, for a new run."""
    values, _, mode = planned_fields(parse(words).job, host)
    return _Fields(**values), mode


def _parse(flags: list[str], check: ImportCheck) -> Any:
    """A whole command line may be pasted, with the script's own flags."""
    classes: Any = _Fields
    parser = _Parser(classes, allow_abbrev=False)
    known = [f"--{field.name}" for field in fields(_Fields)]
    arguments, rest = parser.parse_args_into_dataclasses(
        [_spelt_out(word, known) for word in flags],
        return_remaining_strings=True,
        look_for_args_file=False,
    )
    for before, word in zip(["", *rest], rest, strict=False):
        name = word.partition("=")[0]
        if not word.startswith("--"):
            # Only a file's name is repeated: any other word may be a secret.
            if not before.startswith("-") and word.endswith((".py", ".json", ".yaml", ".yml")):
                check.other_flags.append(word)
        elif close := difflib.get_close_matches(name, known, n=1, cutoff=_LIKENESS):
            check.misspelt_flags[name] = close[0]
        else:
            check.other_flags.append(name)
    return arguments


def _spelt_out(word: str, known: list[str]) -> str:
    """As argparse does, except that a start that several flags share is no error."""
    name, equals, value = word.partition("=")
    matches = [flag for flag in known if flag.startswith(f"--{name[2:].replace('-', '_')}")]
    return f"{matches[0]}{equals}{value}" if name.startswith("--") and len(matches) == 1 else word
