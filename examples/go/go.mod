module examples

go 1.22

require kvferry v0.0.0

replace kvferry => ../../bindings/go
