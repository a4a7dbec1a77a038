.PHONY: help demo test bench-faults

help:
	@echo "make demo          build Collet in release mode and run TPC-H at scale factor 1"
	@echo "make test          run the tests"
	@echo "make bench-faults  measure a cluster with slow and lost nodes; ARGS go to bench/faults.py"

# RocksDB is compiled from source here, so that the binary runs with no library path.
demo:
	scripts/install-packages c++ libclang
	env -u ROCKSDB_LIB_DIR cargo run --release --locked --bin collet -- tpch --scale 1

test:
	scripts/with-test-env cargo test --workspace --locked

RELEASE = $(or $(CARGO_TARGET_DIR),target)/release

bench-faults:
	scripts/with-test-env cargo build --release --locked -p collet -p collet-coordinator --bins
	scripts/with-test-env $(RELEASE)/scheduler-bench
	scripts/with-test-env sh -c '"$$COLLET_TEST_PYTHON" bench/faults.py --collet $(RELEASE)/collet $(ARGS)'
