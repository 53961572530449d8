# Each target sets up what it needs: in the active Python environment, or else in .venv.
ACTIVE = . trt/activate.sh &&
unexport PYTHONDONTWRITEBYTECODE  # Many tests start processes, and each would compile the libraries again.
TOOLS = tests/requirements.txt hydit/web/requirements.txt hydit/batch/requirements.txt
# Two processes of one thread each.
SIDE_BY_SIDE = $(ACTIVE) OMP_NUM_THREADS=1 python -m pytest -n 2 --dist loadfile
BEST_MODE = $$(python -c 'import torch; print("trt" if torch.cuda.is_available() else "torch")')

.PHONY: demo test test-slow test-windows lint

demo: trt/activate.sh
	$(ACTIVE) python sample_t2i.py --demo --infer-mode $(BEST_MODE)

# glibc keeps freed memory, and in large pages, which spares it mapping each tensor anew.
KEEP_MEMORY = glibc.malloc.mmap_threshold=1000000000:glibc.malloc.trim_threshold=1000000000
test test-slow: export GLIBC_TUNABLES = $(KEEP_MEMORY):glibc.malloc.hugetlb=1
test: build/test-tools
ifeq ($(shell nvidia-smi --list-gpus 2>/dev/null | grep -c UUID),0)
	$(SIDE_BY_SIDE) -m "not slow"
else  # GPU tests measure time and memory, so they run afterwards and alone.
	$(SIDE_BY_SIDE) -m "not gpu and not slow"
	$(ACTIVE) python -m pytest -m gpu
endif

test-slow: build/test-tools
	$(SIDE_BY_SIDE) -m "slow and not gpu"

WINE = sh tests/windows/wine.sh
test-windows: build/wine-tools
	OMP_NUM_THREADS=1 $(WINE) -m pytest -n 2 -m wine $$(grep -rl --include='test_*.py' mark.wine tests)

lint: build/test-tools
	$(ACTIVE) ruff check . && ruff format --check . && mypy && lint-imports

trt/activate.sh: requirements.txt trt/requirements.txt
	sh trt/install.sh $(INSTALL_FLAGS)

build/test-tools: trt/activate.sh $(TOOLS)
	$(ACTIVE) python -m pip install --quiet $(addprefix -r ,$(TOOLS))
	mkdir -p build && touch $@

# The installer takes Wine's Python for the active environment. Wine's drive Z is the root.
build/wine-tools: requirements.txt trt/requirements.txt hydit/web/requirements.txt
	VIRTUAL_ENV='Z:$(CURDIR)/.wine/python' $(WINE) trt/install.py
	$(WINE) -m pip install --quiet --no-warn-script-location $$(sed -n '/^pytest/p' tests/requirements.txt)
	mkdir -p build && touch $@
