"""The model that the examples share."""

import inspect
from typing import Any

import kvferry as kf
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The examples compare logits bit for bit, and the fused attention kernels need not repeat their own results.
ATTENTION = "eager"
PROMPT = (
    "A ferry crosses the strait every hour, carrying cars, bicycles and people between the two islands. When the fog "
    "is thick, the captain slows down and sounds the horn, because"
)


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def seeded_model(device: str) -> Any:
    """The same architecture, with the same random weights in every process."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        initializer_range=576**-0.5,
        tie_word_embeddings=True,
        attn_implementation=ATTENTION,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.LlamaForCausalLM(config).to(dtype_for(device)).eval()


def dtype_for(device: str) -> torch.dtype:
    return torch.float32 if device == "cpu" else torch.bfloat16


def load_model(device: str) -> tuple[Any, Any]:
    """The model and its tokenizer; or, where they cannot be downloaded, a seeded model and None."""
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            NAME, dtype=dtype_for(device), attn_implementation=ATTENTION
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError:
        print(f"{NAME} cannot be downloaded: using its architecture with seeded weights, on {device}")
        return seeded_model(device), None
    print(f"using {NAME}, on {device}")
    return model.to(device).eval(), tokenizer


def prompt_ids(tokenizer: Any, device: str) -> torch.Tensor:
    """A batch of one prompt. With no tokenizer, its first bytes stand for its tokens."""
    return torch.tensor([tokenizer(PROMPT).input_ids if tokenizer else list(PROMPT.encode()[:40])], device=device)


@torch.no_grad()
def forward(model: Any, ids: torch.Tensor, past: Any = None) -> tuple[torch.Tensor, Any]:
    """Runs the model on further tokens, and gives each sequence's next logits and the KV cache."""
    # Recent releases of transformers have renamed the argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    output = model(ids, use_cache=True, logits_to_keep=1, **{name: past})
    return output.logits[:, -1], output[name]


def wrap_cache(past: Any) -> kf.Cache:
    """A transformers cache as it is now: each sequence of the batch is one block. It grows into new tensors."""
    return kf.wrap([[layer.keys, layer.values] for layer in past.layers], "layer kv block head token dim")
