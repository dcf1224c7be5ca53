// Package kvferry moves an LLM's KV cache and weights between GPU memory, host memory, files and
// processes. It binds the C library, which it finds through pkg-config. The comments in kvferry.h
// describe each call in full.
//
// Every handle may be used from several goroutines at once. Close it when done: in any order, at any
// time, and more than once if need be. A cache keeps its buffers alive, and a transfer its caches.
//
// A failure is an [*Error], and errors.Is matches it with its [Status]. Nil options are all defaults.
//
// A method that takes a context.Context returns an error that matches ctx.Err() when that ends first.
package kvferry
