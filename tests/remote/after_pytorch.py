"""An agent made after PyTorch was imported either works or is refused with the remedy. It never crashes."""

import importlib

import kvferry as kf

importlib.import_module("torch")
try:
    kf.Agent("lo").close()
except kf.UnsupportedError as refusal:
    assert "create the first agent before" in str(refusal), refusal
    print(f"refused: {refusal}")
