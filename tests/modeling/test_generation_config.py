import json
from pathlib import Path

import pytest

from optimum_gaudi_ext.modeling.generation_config import any_generation_config_saved
from tests.support import tiny


def test_a_setting_that_transformers_wont_write_is_saved_as_it_is():
    model = tiny.model()
    config = model.generation_config
    config.temperature = 0.6
    with pytest.raises(ValueError, match="do_sample"):
        model.save_pretrained("stock")
    with any_generation_config_saved(model):
        model.save_pretrained("ours")
    saved = json.loads(Path("ours/generation_config.json").read_text())
    assert (saved["temperature"], saved.get("do_sample")) == (0.6, None)
    assert model.generation_config is config
