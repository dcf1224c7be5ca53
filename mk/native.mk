# The C++ and Go bindings and their examples, which see only the installed package.

TEST_TARGETS += test-cpp test-load-rank test-go
LINT_TARGETS += lint-cpp lint-go
BUNDLE_TARGETS += bundle-native

NATIVE := $(CURDIR)/build/native
CPP_HEADERS := include/kvferry.hpp $(wildcard include/kvferry/*.hpp)
CPP_TESTS := $(wildcard bindings/cpp/*.cpp)
CPP_FLAGS := -std=c++17 -pthread -Wall -Wextra -Wpedantic -Wshadow -Wold-style-cast -Werror
GO_SOURCES := $(filter-out %_test.go,$(wildcard bindings/go/*.go))

# $(call cpp_program,prefix of kvferry,output,sources and options)
cpp_program = $(CXX) $(CPP_FLAGS) $(3) -I$(1)/include -L$(1)/lib -lkvferry -Wl,-rpath,$(1)/lib -o $(2)

# $(call cpp_server,prefix of kvferry,output). It links to whichever libcuda.so.1 it finds when it runs.
cpp_server = scripts/with cuda -- $(call cpp_program,$(1),$(2),-s examples/cpp/server.cpp $(SIMGPU)/libcuda.so.1 \
	-isystem .tools/cuda/targets/$$(uname -m)-linux/include)

# $(call with_go,prefix of kvferry). Go's build cache cannot see the header, but it sees this option.
with_go = scripts/with go $(2) -- env PKG_CONFIG_PATH=$(1)/lib/pkgconfig CGO_LDFLAGS=-Wl,-rpath,$(1)/lib \
	CGO_CFLAGS="-O1 -DHEADER_CHECKSUM=$$(cksum <$(1)/include/kvferry.h | tr ' ' _)" GOFLAGS=-buildvcs=false

test-cpp: stage simgpu ## Run the C++ tests with and without exceptions, and the C++ examples
	python3 bindings/check_coverage.py $(STAGE)/include/kvferry.h $(CPP_HEADERS)
	mkdir -p $(NATIVE)
	$(call cpp_program,$(STAGE),$(NATIVE)/throwing,$(CPP_TESTS) -fsanitize=address -fsanitize=undefined -fno-sanitize-recover)
	$(NATIVE)/throwing
	$(call cpp_program,$(STAGE),$(NATIVE)/returning,$(CPP_TESTS) -fno-exceptions -fno-rtti)
	$(ON_SIMGPU) $(NATIVE)/returning
	scripts/with nixl -- $(NATIVE)/returning
	@# The tests make no C call of their own, so each import shows a function that they reach.
	diff <(grep -oP '^\w.*\b\Kkvf_\w+(?=\()' $(STAGE)/include/kvferry.h | grep -vx kvf_python_function | sort) \
		<(nm -u $(NATIVE)/returning | grep -o 'kvf_\w*' | sort)
	$(call cpp_program,$(STAGE),$(NATIVE)/first,examples/cpp/first.cpp)
	$(NATIVE)/first
	$(call cpp_program,$(STAGE),$(NATIVE)/prefix_cache,examples/cpp/prefix_cache.cpp)
	$(NATIVE)/prefix_cache
	$(call cpp_server,$(STAGE),$(NATIVE)/server)
	scripts/with cuda -- $(ON_SIMGPU) KVFERRY_SIMGPU_DELAY_US=200 $(NATIVE)/server

test-load-rank: stage simgpu ## Compare what the C++ example load_rank loads with PyTorch's slices
	mkdir -p $(NATIVE)
	$(call cpp_program,$(STAGE),$(NATIVE)/load_rank,examples/cpp/load_rank.cpp)
	$(WITH_KVFERRY) KVFERRY_LOAD_RANK=$(NATIVE)/load_rank KVFERRY_SIMGPU=$(SIMGPU) \
		scripts/with torch -- python -m pytest -q -rs tests/checkpoint/test_load_rank.py

test-go: stage simgpu ## Run the Go tests under the race detector and cgocheck2, and the Go examples
	python3 bindings/check_coverage.py $(STAGE)/include/kvferry.h $(GO_SOURCES)
	$(call with_go,$(STAGE),nixl) go test -C bindings/go -count=1 -race -v | grep -v -e '^=== RUN' -e '^--- PASS'
	$(call with_go,$(STAGE)) GOEXPERIMENT=cgocheck2 $(ON_SIMGPU) go test -C bindings/go -count=1
	$(call with_go,$(STAGE)) go run -C examples/go -race ./first
	$(call with_go,$(STAGE)) $(ON_SIMGPU) go run -C examples/go -race ./offload

lint-cpp:
	for header in $(CPP_HEADERS); do $(CXX) $(CPP_FLAGS) -Wconversion -fsyntax-only -x c++ $$header; done
	$(CXX) $(CPP_FLAGS) -std=c++20 -Iinclude -fsyntax-only bindings/cpp/core.cpp

lint-go: stage
	scripts/with go -- bash -c '! gofmt -l bindings/go examples/go | grep .'
	$(call with_go,$(STAGE)) go vet -C bindings/go ./...
	$(call with_go,$(STAGE)) go vet -C examples/go ./...

bundle-native: bundle-core simgpu
	mkdir -p $(BUNDLE)/native
	$(call cpp_server,$(BUNDLE),$(BUNDLE)/native/cpp-server)
	$(call cpp_program,$(BUNDLE),$(BUNDLE)/native/cpp-tests,-s $(CPP_TESTS))
	$(call with_go,$(BUNDLE)) go build -C examples/go -ldflags='-s -w' -o $(BUNDLE)/native/go-offload ./offload
	$(call with_go,$(BUNDLE)) go test -C bindings/go -c -ldflags='-s -w' -o $(BUNDLE)/native/go-tests
	gzip $(BUNDLE)/native/*
	install -D tests/checkpoint/test_load_rank.py $(BUNDLE)/checkpoint/test_load_rank.py
	$(call cpp_program,$(BUNDLE),$(BUNDLE)/checkpoint/load_rank,-s examples/cpp/load_rank.cpp)
