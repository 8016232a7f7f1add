"""Any causal language model of Transformers, shrunk from its default config."""

import re

import torch
import transformers

MAX_PARAMETERS = 30_000_000
LAYERS = 4
SMALL = {
    r"(hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_size|word_embed_proj_dim)": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_inner|dff|d_ff)(_mlp)?": 64,
    r"(num_hidden_layers|num_layers|n_layers?|(en|de)coder_layers)": LAYERS,
    r"(num_attention_heads|n_heads?|num_key_value_heads|(en|de)coder_attention_heads)": 4,
    r"(head_dim|d_head|rotary_dim|v_head_dim|.*_lora_rank)": 16,
    r"(qk_rope_head_dim|qk_nope_head_dim)": 8,
    r"(num_experts|num_local_experts|n_routed_experts|moe_num_experts)": 4,
    r"(num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts)": 2,
    r"(n_groups?|num_expert_group|n_shared_experts|topk_group|first_k_dense_replace)": 1,
    r"(mamba_n_heads|mamba_num_heads)": 8,
    r"(mamba_d_head|mamba_head_dim|mamba_d_state|ssm_state_size|(mamba_)?chunk_size)": 16,
    r"(linear(_key|_value)?|index(er)?)_head_dim": 16,
    r"(linear_num(_key|_value)?|index_num|index(er)?_n)_heads": 4,
    r"(unpadded_)?vocab_size(_per_layer_input)?": 128,
    r"(pad|bos|eos)_token_id": 1,
}
# By model type: what those rules can't tell.
_MAMBA, _ROPE = "linear_attention", {"rope_type": "default", "rope_theta": 1e4}
PARTICULAR = {
    "blt": {"encoder_hash_byte_group_vocab": 128},
    "blt_local_encoder": {"hidden_size_global": 64},
    "blt_local_decoder": {"hidden_size_global": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 4},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64, "moe_top_k": 2},
    },
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 127, "<|extra_200|>": 126}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 16},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}
    },
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 4},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8, "state_size": 16},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_budget": 8, "indexer_compress_ratio": 2}
    | {"indexer_n_heads": 4, "indexer_head_dim": 16},
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 2,
        "local_attn_chunk_length": 8,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": [_MAMBA, "hybrid"] * 2},
    "zamba2": {"layers_block_type": [_MAMBA, "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config, fill_unset, **given):
    """A new config of the same class, given only the sizes, so that it derives the rest."""
    settings = {}
    for key, value in config.to_dict().items():
        if isinstance(vars(config).get(key), transformers.PreTrainedConfig):
            settings[key] = shrunk(vars(config)[key], fill_unset)
        elif isinstance(value, float) and re.search("drop|jitter", key):
            settings[key] = 0.0
        elif type(value) is int or (fill_unset and value is None):
            for pattern, size in SMALL.items():
                if re.fullmatch(pattern, key):
                    settings[key] = size
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    if hasattr(config, "is_decoder"):
        settings["is_decoder"] = True
    return type(config)(**settings | PARTICULAR.get(config.model_type, {}) | given)


def build(name, fill_unset=False, **given):
    config = shrunk(transformers.AutoConfig.for_model(name), fill_unset, **given)
    return _built(transformers.AutoModelForCausalLM, config)


def published(name, fill_unset=False, **given):
    """With the class and the towers that such a model has on the Hub."""
    config = shrunk(transformers.AutoConfig.for_model(name), fill_unset, **given)
    whole = transformers.AutoModelForImageTextToText
    is_whole = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return _built(whole if is_whole else transformers.AutoModelForCausalLM, config)


def _built(auto_class, config):
    with torch.device("meta"):
        if auto_class.from_config(config).num_parameters() > MAX_PARAMETERS:
            raise MemoryError("not tiny")
    torch.manual_seed(0)
    return auto_class.from_config(config, dtype=torch.float32)
