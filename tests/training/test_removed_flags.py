import dataclasses
import os

import pytest
import transformers
from transformers import HfArgumentParser

from optimum_gaudi_ext import GaudiError, GaudiSeq2SeqTrainingArguments, GaudiWarning

OPTIMUM_HABANA_FIELDS = """
    use_habana gaudi_config_name use_lazy_mode use_hpu_graphs use_hpu_graphs_for_inference
    use_hpu_graphs_for_training disable_tensor_cache_hpu_graphs max_hpu_graphs use_compiled_autograd
    compile_from_sec_iteration compile_dynamic use_regional_compilation cache_size_limit
    inline_inbuilt_nn_modules allow_unspec_int_on_nn_module use_zero3_leaf_promotion
    distribution_strategy context_parallel_size fp8 minimize_memory sdp_on_bf16 attn_implementation
    flash_attention_recompute flash_attention_fast_softmax flash_attention_causal_mask
    flash_attention_fp8 pipelining_fwd_bwd non_blocking_data_copy throughput_warmup_steps
    adjust_throughput ignore_eos profiling_steps profiling_warmup_steps profiling_steps_eval
    profiling_warmup_steps_eval profiling_record_shapes profiling_with_stack predict_with_generate
    generation_max_length generation_num_beams generation_config sortish_sampler
    overwrite_output_dir warmup_ratio logging_dir group_by_length save_safetensors no_cuda adafactor
    per_gpu_train_batch_size per_gpu_eval_batch_size include_inputs_for_metrics
    include_tokens_per_second torchdynamo fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap
    push_to_hub_model_id push_to_hub_organization push_to_hub_token ray_scope half_precision_backend
    fp16_backend fp16_opt_level jit_mode_eval use_ipex use_mps_device use_legacy_prediction_loop
    past_index tpu_num_cores tpu_metrics_debug mp_parameters
"""
only_on_5 = pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="Transformers 4 has these flags itself"
)


def parse(line):
    parser = HfArgumentParser(GaudiSeq2SeqTrainingArguments)
    return parser.parse_args_into_dataclasses(["--output_dir", "runs/mine", *line.split()])[0]


def test_every_field_of_optimum_habana_exists():
    ours = {field.name for field in dataclasses.fields(GaudiSeq2SeqTrainingArguments)}
    assert set(OPTIMUM_HABANA_FIELDS.split()) - ours == set()


@pytest.mark.parametrize(
    ("line", "successor", "value"),
    [
        ("--overwrite_output_dir", "overwrite_output_dir", True),
        ("--evaluation_strategy epoch", "eval_strategy", "epoch"),
        ("--no_cuda", "use_cpu", True),
        ("--adafactor", "optim", "adafactor"),
        ("--per_gpu_train_batch_size 3", "train_batch_size", 3),
        ("--per_gpu_eval_batch_size 5", "eval_batch_size", 5),
        ("--torchdynamo eager", "torch_compile_backend", "eager"),
        ("--fp16_backend cpu_amp", "half_precision_backend", "cpu_amp"),
        ("--include_inputs_for_metrics", "include_for_metrics", ["inputs"]),
        ("--tpu_metrics_debug", "debug", ["tpu_metrics_debug"]),
        ("--push_to_hub_organization us", "hub_model_id", "us/mine"),
        ("--push_to_hub_organization us --push_to_hub_model_id it", "hub_model_id", "us/it"),
        pytest.param(
            "--group_by_length", "train_sampling_strategy", "group_by_length", marks=only_on_5
        ),
        pytest.param(
            "--include_tokens_per_second", "include_num_input_tokens_seen", "all", marks=only_on_5
        ),
    ],
)
def test_a_removed_flag_reaches_its_successor(line, successor, value):
    assert getattr(parse(line), successor) == value


@pytest.mark.parametrize(
    ("line", "steps"),
    [
        ("--warmup_ratio 0.1", 100),
        ("--warmup_ratio 1", 1000),
        ("--warmup_ratio 0.1 --warmup_steps 7", 7),
    ],
)
def test_warm_up_is_as_long_as_on_transformers_4(line, steps):
    assert parse(line).get_warmup_steps(1000) == steps


@only_on_5
def test_a_copy_can_set_the_successor_or_drop_the_old_flag():
    args = parse(
        "--per_gpu_train_batch_size 2 --evaluation_strategy epoch --include_inputs_for_metrics"
    )
    changes = {"per_device_train_batch_size": 16, "eval_strategy": "no"}
    copy = dataclasses.replace(args, **changes, include_inputs_for_metrics=False)
    for same in (copy, dataclasses.replace(copy)):
        assert (same.train_batch_size, same.eval_strategy, same.include_for_metrics) == (
            16,
            "no",
            [],
        )


def test_an_old_flag_and_its_successor_must_agree():
    assert parse("--evaluation_strategy epoch --eval_strategy epoch").eval_strategy == "epoch"
    with pytest.raises(GaudiError, match="--evaluation_strategy is an old form of --eval_strategy"):
        parse("--evaluation_strategy no --eval_strategy epoch")


def test_a_copy_with_another_ratio_follows_it():
    args = dataclasses.replace(parse("--warmup_ratio 0.1"), warmup_ratio=0.5)
    assert args.get_warmup_steps(10) == 5


@only_on_5
@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("--fsdp_min_num_params 9", "min_num_params", 9),
        ("--fsdp_transformer_layer_cls_to_wrap Block", "transformer_cls_names_to_wrap", "Block"),
    ],
)
def test_fsdp_flags_reach_the_plugin_and_need_fsdp(line, key, value):
    assert dataclasses.replace(parse(f"--fsdp full_shard {line}")).fsdp_plugin_args[key] == value
    with pytest.raises(GaudiError, match="need --fsdp"):
        parse(line)


@only_on_5
def test_flags_whose_successor_is_a_variable():
    parse("--logging_dir logs --ray_scope all")
    assert (os.environ["TENSORBOARD_LOGGING_DIR"], os.environ["RAY_SCOPE"]) == ("logs", "all")


@only_on_5
@pytest.mark.parametrize(
    "line",
    [
        "--save_safetensors False",
        "--no_save_safetensors",
        "--fp16_opt_level O2",
        "--jit_mode_eval",
        "--use_ipex",
        "--use_mps_device",
        "--use_legacy_prediction_loop",
    ],
)
def test_a_harmless_flag_with_no_successor_warns(line):
    with pytest.warns(GaudiWarning, match=line.split()[0].replace("no_", "")):
        parse(line)


@only_on_5
@pytest.mark.parametrize(
    "line",
    [
        "--past_index 1",
        "--tpu_num_cores 8",
        "--mp_parameters x",
        "--half_precision_backend apex",
        "--warmup_ratio 2",
    ],
)
def test_a_flag_that_would_change_results_is_refused(line):
    with pytest.raises(GaudiError, match=line.split()[0]):
        parse(line)
