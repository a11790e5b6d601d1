PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test lint gpu-check slurm-check kill-check perf

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/cilbench run simplecil ncptm-fm ncptm-cm drl --dataset digits --split B0Inc5 --shots 30 --backbone tiny \
		--preprocess light --results results/demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check: $(INSTALLED)
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch sees no CUDA GPU here.")'
	$(BIN)/pytest -m gpu

slurm-check: $(INSTALLED)
	tests/with-slurm $(BIN)/pytest -m slurm

kill-check: $(INSTALLED)
	$(BIN)/pytest -m crash_recovery

perf: $(INSTALLED)
	@$(BIN)/python perf/kernels.py
	@$(BIN)/python perf/commands.py reading
	@$(BIN)/python perf/commands.py cached cifar simplecil
