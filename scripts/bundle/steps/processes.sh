# Two processes share PyTorch's tensors, and copies from imported memory are timed beside local ones.
status=0
python3 processes/pytorch.py || status=1
kvferry bench --json --case imported_permute --case imported_onboard || status=1
exit $status
