# Block files: their speed from host and GPU memory, and a model that goes on from one in a new process
status=0
kvferry bench --json --case file_write --case file_read --case file_onboard || status=1
HF_HUB_OFFLINE=1 python3 examples/python/restart.py || status=1
exit $status
