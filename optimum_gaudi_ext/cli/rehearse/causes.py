"""Puts what dynamo says of a break or a recompilation into plain words, each with a fix."""

import re

from optimum_gaudi_ext.planning.messages import in_one_line

SKIPPED = "Skipping the function"
_OUTSIDE = "Move it out of the compiled code"
_UNLESS_COMPILING = "put it under `if not torch.compiler.is_compiling():`"
# The first whose pattern is in dynamo's reason: what happens, and the fix.
_BREAKS = [
    (
        r"builtin operator `print`",
        "print() can't be compiled",
        f"Drop it, print in the training loop or a callback, or {_UNLESS_COMPILING}.",
    ),
    (
        r"logging\.|Logger|_warnings\b|warnings\.warn|module: (logging|warnings)",
        "Logging and warnings can't be compiled",
        f"Log in the training loop or a callback, or {_UNLESS_COMPILING}.",
    ),
    (
        r"Data-dependent (branching|jump|assert)|data.dependent expression|Could not guard",
        "Python decides (`if`, `while` or `assert`) by a tensor's value",
        "Compute both sides and choose with torch.where. Make a mere check outside the model.",
    ),
    (
        r"Tensor\.(item|tolist|numpy)|_local_scalar_dense|Data dependent operator",
        "A tensor's value is read (.item(), .tolist() or float())",
        "Keep it a tensor. To log it, return it or store its detach(), and read it in the loop.",
    ),
    (
        r"Dynamic shape operator|[Dd]ynamic slicing|data.dependent",
        "A shape depends on the data (a boolean mask as an index, nonzero or unique)",
        "Keep the shape: multiply by the mask or use torch.where, and give a loss ignore_index.",
    ),
    (
        r"Tensor\.backward|autograd\.(grad|backward)",
        "The backward pass is started inside the compiled code",
        "Compile only the model or the loss, and call backward() outside. It is compiled too.",
    ),
    (
        r"graph_break\(\)|compiler\.disable|_dynamo\.disable",
        "The code asks not to be compiled here (graph_break() or torch.compiler.disable)",
        "Remove that, or call this code outside the model.",
    ),
]
_OTHER_BREAK = f"{_OUTSIDE}, write it with torch's operators, or {_UNLESS_COMPILING}."
_IN_A_LIBRARY = (
    "The library's code does this. If your forward() calls it, move the call into the loop. "
    "Otherwise change the setting that leads to that line, or try another model or version."
)
_IN_A_REPLACEMENT = "This is our fault, so please report it. --skip_replacements may avoid it."


def first_reason(reason: str) -> str:
    """Dynamo adds hints, and the breaks that it met while it handled this one."""
    title = re.search(r"(.*)\n +Explanation: (.*)", reason)
    context = re.search(r"Developer debug context: (.*)", reason)
    if title is None:
        return reason.strip().partition("\n")[0]
    explanation = title[2].partition(" This function is")[0]  # Its examples would mislead.
    return "\n".join([title[1].strip(), explanation, context[1] if context else ""])


def skips_a_function(reason: str) -> bool:
    return bool(re.search("skipping the (rest of the )?(function|frame)", reason, re.I))


def first_error(error: BaseException) -> str:
    return in_one_line(error)[:300]


def for_break(reason: str, inside: str | None) -> tuple[str, str]:
    title, _, rest = reason.partition("\n")
    named = re.search(r"`([\w.]+?)\.?`", rest.partition("\n")[0])
    named = named or re.search(r"qualname: ([\w.]+)", rest)
    other = f"Dynamo can't compile {named[1] if named else 'this'} ({title.rstrip('.')})"
    known = (words for pattern, *words in _BREAKS if re.search(pattern, reason))
    what, fix = next(known, (other, _OTHER_BREAK))
    if inside and inside.startswith("optimum_gaudi_ext."):
        return what, _IN_A_REPLACEMENT
    if inside and inside.startswith(("transformers.", "peft.", "trl.")):
        return what, _IN_A_LIBRARY
    return what, fix


# The first whose pattern is in the guard that failed.
_GUARDS = {
    "read": r"^___stack\d+(\[\d+\])* [=<>]",
    "mode": r"GLOBAL_STATE|\.training\b",
    "hooks": r"_hooks\b",
    "shape": r"(size|rank) mismatch|\.size\(\)\[",
    "tensor": r"^tensor '",
    "length": r"^len\(|^not \w|___dict_contains|dict\.keys|___tuple_iterator_len",
    "number": r"[=<>]=? -?[\d.]+(e[-+]?\d+)?$|^-?[\d.]+ [<>]",
}
# Python state that changes as the job goes on.
STATE = ("number", "length")


def guard_in(text: str) -> str:
    """Dynamo adds comments and a stack."""
    return re.split(r"\s+#|\n|\. Guard failed| \(HINT", text, maxsplit=1)[0].strip()[:200]


def of_guard(text: str) -> str:
    guard = guard_in(text)
    return next((cause for cause, pattern in _GUARDS.items() if re.search(pattern, guard)), "other")


NO_FIX = "None is needed."
LATER = "It may go with that break. Rehearse without it, or on one card if it is FSDP's."
FEW_SHAPES = "None is needed while the shapes stay few."
# By cause: what the compiled code was compiled again for, and the fix.
RECOMPILATIONS = {
    "shape": ("a new shape of batch", ""),
    "mode": ("a change between training and evaluation", NO_FIX),
    "wrapper": ("the state of DDP, FSDP or the optimizer", NO_FIX),
    "shared": ("another use of a function that a break has cut off", LATER),
    "layer_kind": ("another kind of block", NO_FIX),
    "layer_number": (
        "a Python number that differs from block to block",
        "Keep it in a buffer, or don't read it in forward(), so that the blocks share one graph.",
    ),
    "number": (
        "a Python number that has changed",
        "Make it a tensor: pass torch.tensor(value), or keep it in a buffer that you change in "
        "place, and choose by it with torch.where. Or move the code that reads it into the loop.",
    ),
    "length": (
        "a Python list or dict that has changed",
        "Don't collect in forward() or a hook. Return the value, assign it to one attribute, or "
        "add it to a buffer, and collect it in the loop.",
    ),
    "read": (
        "a Python value that the break on this line gave",
        "Remove the break: keep the value a tensor, or compute it outside the compiled code.",
    ),
    "hooks": (
        "a hook that was added or removed",
        "Register each hook once, before the first step.",
    ),
    "inner_shape": (
        "a shape that changes although the batch's does not",
        "Keep the shape: multiply by a mask or use torch.where, and don't let a tensor grow.",
    ),
    "tensor": (
        "a tensor whose dtype, device, strides or requires_grad has changed",
        "Give it the same ones in every step: use .contiguous(), .to() or .detach().",
    ),
    "other": (
        "a Python value that has changed",
        "Give it its lasting value before the first step, or move the code that reads it into "
        "the loop.",
    ),
}
RAISE_THE_LIMIT = "Raise --cache_size_limit, or torch._dynamo.config.recompile_limit in a script."
FAILURE = (
    "Check that it runs without compiling. If so, write it with other operators, or put it in a "
    "function under @torch.compiler.disable."
)
NOT_CALLED = (
    "Call what torch.compile or prepare() returns, as in `model = torch.compile(model)`, and not "
    "one of its methods. Unset TORCHDYNAMO_DISABLE."
)
NO_GRAPH = (
    'Compile with backend="hpu_backend", remove the breaks, and don\'t turn the compiler off with '
    "TORCH_COMPILE_DISABLE or torch.compiler.set_stance."
)
