# Each target sets up what it needs: in the active Python environment, or else in .venv.
ACTIVE = . trt/activate.sh &&

.PHONY: demo test lint

demo: trt/activate.sh
	$(ACTIVE) python sample_t2i.py --demo

test: build/test-tools
	$(ACTIVE) python -m pytest

lint: build/test-tools
	$(ACTIVE) ruff check . && ruff format --check . && mypy

trt/activate.sh: requirements.txt trt/requirements.txt
	sh trt/install.sh $(INSTALL_FLAGS)

build/test-tools: trt/activate.sh tests/requirements.txt
	$(ACTIVE) python -m pip install --quiet -r tests/requirements.txt
	mkdir -p build && touch $@
