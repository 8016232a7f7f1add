"""The real optimum-habana, on the simulator. This needs the environment `.venv-peer`.

`python -m tests.support.peer FOLDER` has its own arguments and trainer write checkpoints.
"""

import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

CHECKPOINT_FLAGS = {
    "use_habana": True,
    "use_lazy_mode": True,
    "weight_decay": 0.1,
    "save_strategy": "steps",
    "save_steps": 2,
}


def stand_in_for_torchvision():
    """optimum-habana imports it without declaring it. No text model uses it."""
    if "torchvision" not in sys.modules and importlib.util.find_spec("torchvision") is None:
        importlib.import_module("transformers.utils")  # First, so that it sees none.
        for name in ("", ".transforms", ".transforms.v2", ".transforms.functional"):
            sys.modules[f"torchvision{name}"] = mock.MagicMock(__spec__=mock.Mock())


def write_checkpoints(folder):
    """Trains the Llama in `base` for four steps, as `full` and as `lora`, with the fused AdamW.

    LoRA leaves the group without weight decay empty, and optimum-habana drops that group.
    """
    stand_in_for_torchvision()
    import peft
    from optimum import habana

    from tests.support import tiny

    base = Path(folder, "base")
    for name in ("full", "lora"):
        flags = {**tiny.FLAGS, **CHECKPOINT_FLAGS, "output_dir": str(Path(folder, name))}
        args = habana.GaudiTrainingArguments(**flags)
        if name == "full":
            tiny.model("llama").save_pretrained(base)
        model = tiny.AutoModelForCausalLM.from_pretrained(base)
        if name == "lora":
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
        config = habana.GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True)
        habana.GaudiTrainer(model, config, args, train_dataset=tiny.records()).train()


if __name__ == "__main__":
    from optimum_gaudi_ext import simulator

    os.environ.update(PT_HPU_LAZY_MODE="1", PT_HPU_AUTOLOAD="1")
    simulator.activate()
    write_checkpoints(sys.argv[1])
