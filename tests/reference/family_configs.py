"""Small configs of the newer families: with nothing but sizes, and with the keys that published folders have."""

from random_models import VOCABULARY

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 60, "intermediate_size": 77, "num_attention_heads": 6}
SIZES |= {"num_key_value_heads": 2, "num_hidden_layers": 2}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 7, "linear_value_head_dim": 9}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
EXPERTS |= {"shared_expert_intermediate_size": 23}
IDS = {"pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2}
GEMMA = {"head_dim": 6, "global_head_dim": 16, "sliding_window": 7}

DEFAULTS = {
    name: {"model_type": name} | SIZES | keys
    for name, keys in {
        "gemma4_text": GEMMA | {"num_hidden_layers": 3, "hidden_size_per_layer_input": 0},
        "gemma4_unified_text": GEMMA,
        "granite": {},
        "ministral3": {"head_dim": 14},
        "olmo2": IDS,
        "olmo3": IDS | {"num_hidden_layers": 4, "sliding_window": 7},
        "phi3": IDS,
        "qwen3_5_text": DELTA | {"num_hidden_layers": 4, "head_dim": 24},
        "qwen3_5_moe_text": DELTA | EXPERTS | {"num_hidden_layers": 4, "head_dim": 24},
        "smollm3": IDS | {"num_hidden_layers": 4},
    }.items()
}

PLAIN = {"attention_bias": False, "attention_dropout": 0.0, "use_cache": True, "dtype": "bfloat16"}
QWEN = PLAIN | {
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "num_hidden_layers": 3,
    "output_gate_type": "swish",
    "pad_token_id": None,
    "partial_rotary_factor": 0.25,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [1, 1, 1],
        "partial_rotary_factor": 0.25,
        "rope_theta": 300,
        "rope_type": "default",
    },
}
GEMMA_4 = PLAIN | {
    "attention_k_eq_v": True,
    "enable_moe_block": False,
    "expert_intermediate_size": None,
    "final_logit_softcapping": 3.0,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0,
    "layer_types": [SLIDING, FULL, FULL],
    "moe_intermediate_size": None,
    "num_experts": None,
    "num_global_key_value_heads": 1,
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        FULL: {"partial_rotary_factor": 0.25, "rope_theta": 900.0, "rope_type": "proportional"},
        SLIDING: {"rope_theta": 40.0, "rope_type": "default"},
    },
    "top_k_experts": None,
    "use_bidirectional_attention": "vision",
    "use_double_wide_mlp": False,
    "vocab_size_per_layer_input": VOCABULARY,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16, "beta_fast": 32.0, "beta_slow": 1.0}
PUBLISHED = {
    name: DEFAULTS[name] | keys
    for name, keys in {
        "gemma4_text": GEMMA_4,
        "gemma4_unified_text": GEMMA_4,
        "granite": PLAIN
        | {"attention_multiplier": 0.2, "embedding_multiplier": 12.0, "logits_scaling": 1.6, "mlp_bias": False}
        | {"residual_multiplier": 0.22, "rope_scaling": None, "rope_theta": 1e7, "tie_word_embeddings": True},
        "ministral3": {
            "max_position_embeddings": 128,
            "rope_parameters": YARN
            | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e6, "type": "yarn"},
            "sliding_window": None,
        },
        "olmo2": PLAIN | {"rms_norm_eps": 1e-6, "rope_scaling": None, "rope_theta": 500000},
        "olmo3": PLAIN
        | {"layer_types": [SLIDING, FULL, SLIDING, FULL], "max_position_embeddings": 128, "rope_theta": 500000}
        | {"rope_scaling": YARN | {"attention_factor": 1.2079441541679836}},
        "phi3": PLAIN
        | {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        | {"full_attn_mod": 1, "interpolate_factor": 1, "mlp_bias": False}
        | {"lm_head_bias": False, "max_position_embeddings": 128, "original_max_position_embeddings": 16}
        | {"partial_rotary_factor": 0.6, "rope_theta": 10000.0, "sliding_window": 21, "tie_word_embeddings": True}
        | {"rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.1, 1.3], "long_factor": [1.2, 3.5, 9]}},
        "qwen3_5_text": QWEN,
        "qwen3_5_moe_text": QWEN | {"router_aux_loss_coef": 0.001},
        "smollm3": PLAIN
        | {"layer_types": [FULL] * 4, "max_window_layers": 28, "no_rope_layer_interval": 4, "pretraining_tp": 2}
        | {"no_rope_layers": [1, 0, 1, 1], "rope_scaling": None, "rope_theta": 5e6, "sliding_window": None}
        | {"tie_word_embeddings": True, "use_sliding_window": False},
    }.items()
}
