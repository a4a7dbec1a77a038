.PHONY: help demo test

help:
	@echo "make demo   build Collet in release mode and run TPC-H at scale factor 1"
	@echo "make test   run the tests"

# RocksDB is compiled from source here, so that the binary runs with no library path.
demo:
	scripts/install-packages c++ libclang
	env -u ROCKSDB_LIB_DIR cargo run --release --locked --bin collet -- tpch --scale 1

test:
	scripts/with-test-env cargo test --workspace --locked
