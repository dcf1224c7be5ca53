# The C tests, which see only the installed package.

TEST_TARGETS += test-c test-c-sanitizers
BUNDLE_TARGETS += bundle-c

C_TESTS := $(CURDIR)/build/c_tests
C_PROGRAMS := $(filter-out unload,$(basename $(notdir $(wildcard c_tests/*.c))))
WITH_CMAKE := scripts/with python --
CTEST := $(WITH_CMAKE) ctest --output-on-failure --no-tests=error --test-dir

# $(call build_c_tests,folder,compiler options). The package is copied first, to show that it can move.
define build_c_tests
	rm -rf "$(1)" && mkdir -p "$(1)" && cp -a "$(STAGE)" "$(1)/moved"
	$(WITH_CMAKE) cmake -S c_tests -B "$(1)" -G Ninja --log-level=WARNING \
		-DCMAKE_PREFIX_PATH="$(1)/moved" -DCMAKE_C_FLAGS="$(2)"
	$(WITH_CMAKE) cmake --build "$(1)" -- --quiet
endef

# The last two commands show that the dlclose test fails on a library that is linked without `-z nodelete`.
test-c: stage simgpu ## Run the C tests and the C example, also on the simulated driver
	$(call build_c_tests,$(C_TESTS),-g)
	$(CTEST) "$(C_TESTS)"
	$(ON_SIMGPU) $(CTEST) "$(C_TESTS)" -R _gpu
	$(CC) -shared -Wl,--whole-archive "$(STAGE)/lib/libkvferry.a" -Wl,--no-whole-archive -ldl -lm -pthread \
		-o "$(C_TESTS)/unloadable.so"
	{ ! "$(C_TESTS)/unload" "$(C_TESTS)/unloadable.so"; } | grep -q 'dlclose unmapped the library'

test-c-sanitizers: stage simgpu ## Run the C tests under AddressSanitizer, LeakSanitizer and UBSan
	$(call build_c_tests,$(C_TESTS)-sanitized,-g -fsanitize=address -fsanitize=undefined -fno-sanitize-recover)
	$(CTEST) "$(C_TESTS)-sanitized" -E '_gpu|package'
	$(ON_SIMGPU) $(CTEST) "$(C_TESTS)-sanitized" -R _gpu -E guest

.PHONY: test-c-valgrind
test-c-valgrind: stage ## Run the C tests under valgrind, which must be installed
	$(call build_c_tests,$(C_TESTS),-g)
	cd "$(C_TESTS)" && for test in $(C_PROGRAMS) zeros example; do \
		valgrind --quiet --error-exitcode=1 --leak-check=full --show-leak-kinds=definite \
			--errors-for-leak-kinds=definite --suppressions="$(CURDIR)/c_tests/valgrind.supp" ./$$test; \
	done

bundle-c: bundle-core
	mkdir -p $(BUNDLE)/c_tests
	for test in $(C_PROGRAMS); do \
		$(CC) -s c_tests/$$test.c -I$(BUNDLE)/include -L$(BUNDLE)/lib -lkvferry -ldl -pthread \
			-o $(BUNDLE)/c_tests/$$test; \
	done
