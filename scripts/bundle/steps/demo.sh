# The machine's description, and the demo.
kvferry info
kvferry demo
