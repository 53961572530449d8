# Each target sets up what it needs: in the active Python environment, or else in .venv.
ACTIVE = . trt/activate.sh &&
unexport PYTHONDONTWRITEBYTECODE  # Many tests start processes, and each would compile the libraries again.
TOOLS = tests/requirements.txt hydit/web/requirements.txt hydit/batch/requirements.txt
BEST_MODE = $$(python -c 'import torch; print("trt" if torch.cuda.is_available() else "torch")')

.PHONY: demo test test-slow lint

demo: trt/activate.sh
	$(ACTIVE) python sample_t2i.py --demo --infer-mode $(BEST_MODE)

# Two processes of one thread each. GPU tests measure time and memory, so they run afterwards and alone.
test: build/test-tools
	$(ACTIVE) OMP_NUM_THREADS=1 python -m pytest -m "not gpu and not slow" -n 2 --dist loadfile
	$(ACTIVE) python -m pytest -m gpu

test-slow: build/test-tools
	$(ACTIVE) OMP_NUM_THREADS=1 python -m pytest -m "slow and not gpu" -n 2 --dist loadfile

lint: build/test-tools
	$(ACTIVE) ruff check . && ruff format --check . && mypy && lint-imports

trt/activate.sh: requirements.txt trt/requirements.txt
	sh trt/install.sh $(INSTALL_FLAGS)

build/test-tools: trt/activate.sh $(TOOLS)
	$(ACTIVE) python -m pip install --quiet $(addprefix -r ,$(TOOLS))
	mkdir -p build && touch $@
