"""Fills a transformers model's parameters straight from a checkpoint, and compares it with from_pretrained."""

import tempfile
import time

import kvferry as kf
import torch
import transformers
from huggingface_hub import snapshot_download
from model import ATTENTION, NAME, best_device, dtype_for, prompt_ids, seeded_model

device = best_device()
transformers.logging.disable_progress_bar()

with tempfile.TemporaryDirectory() as scratch:
    try:
        folder = snapshot_download(NAME, allow_patterns=["config.json", "*.safetensors"])
        print(f"using {NAME}, on {device}")
    except OSError:
        print(f"{NAME} cannot be downloaded: using its architecture with seeded weights, on {device}")
        seeded_model(device).save_pretrained(folder := scratch)

    options = {"dtype": dtype_for(device), "attn_implementation": ATTENTION}
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(device)
    prompt = prompt_ids(None, device)
    with torch.no_grad():
        expected = reference.to(device)(prompt).logits
        # New, poisoned parameters, so that every value has to come from the file.
        for parameter in model.parameters():
            parameter.data = torch.full_like(parameter, torch.nan)

        started = time.perf_counter()
        kf.load_into(folder, model.state_dict())
        seconds = time.perf_counter() - started

        assert torch.equal(model(prompt).logits, expected), "load_into gave other logits than from_pretrained"
    print(f"filled {len(kf.Checkpoint(folder))} tensors in {seconds:.2f} s; the logits are those of from_pretrained")
