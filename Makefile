# make            builds target/release/tagmq
# make run        measures a two-rank job on tagmq and on Open MPI's default layer
# make test       runs the tests; test-rust, test-examples and test-jobs are its parts
# make test-long  runs those that need slow rigs; it needs root
# make lint       checks format and style in every language
# make install    copies the program, the plugin, the manual page, completions and a module file
#                 under $(DESTDIR)$(PREFIX); uninstall removes them
# make deb        builds a Debian package in target/debian
# make wheel      builds a wheel for pip in target/wheels

PREFIX ?= /usr/local
CARGO_TARGET_DIR ?= target

export CARGO_TARGET_DIR
# All builds of the plugin share their dependencies.
export TAGMQ_PLUGIN_TARGET_DIR := $(CARGO_TARGET_DIR)/plugin
# rustup installs here, and a shell that was already open does not know it.
export PATH := $(PATH):$(or $(CARGO_HOME),$(HOME)/.cargo)/bin

program := $(CARGO_TARGET_DIR)/release/tagmq
# Some shells do not expand the tilde of PREFIX=~/DIR.
prefix := $(PREFIX:~/%=$(HOME)/%)
root := $(DESTDIR)$(prefix)
plugin := $(root)/lib/tagmq/mca_mtl_tagmq.so
page := $(root)/share/man/man1/tagmq.1
for_bash := $(root)/share/bash-completion/completions/tagmq
for_zsh := $(root)/share/zsh/site-functions/_tagmq
for_fish := $(root)/share/fish/vendor_completions.d/tagmq.fish
module := $(root)/share/modulefiles/tagmq/$(shell sed -n '0,/^version = "\(.*\)"/s//\1/p' Cargo.toml)
maturin := $(CARGO_TARGET_DIR)/maturin-1.9.6
packages := $(CARGO_TARGET_DIR)/debian
# The program only starts jobs and asks them questions, so its own copy of the library is not worth
# the optimiser's time. The plugin has a profile of its own.
quickly := --release --locked --config profile.release.opt-level=0 \
    --config profile.release.package.tagmq.opt-level=0
# For its own code, which has the loops of `tagmq bench`.
lightly := -Copt-level=1 -Clto=off

.PHONY: build run test test-rust test-examples test-jobs test-long lint install install-built
.PHONY: uninstall deb wheel clean build-tools test-tools long-tools
# Ranks spin, so two jobs at once would starve each other.
.NOTPARALLEL:

build: build-tools
	cargo rustc $(quickly) --bin tagmq -- $(lightly)

run: build
	"$(program)" bench

test: test-tools build
	scripts/test rust examples jobs

test-rust test-examples: test-tools
	scripts/test $(@:test-%=%)

test-jobs: test-tools build
	scripts/test jobs

test-long: long-tools wheel build
	scripts/test long

lint:
	@scripts/set-up lint
	scripts/lint

# After `make`, `sudo make install` must not build again as root, who may have no Rust.
install: $(if $(and $(SUDO_USER),$(wildcard $(program))),,build) install-built

# $(call place,COMMAND,FILE) saves what the command prints. Renaming spares running jobs, and the
# draft stays out of the plugin's folder, where Open MPI would look at it.
place = $(1) >"$(root)/bin/.tagmq-draft" && chmod 644 "$(root)/bin/.tagmq-draft" && \
    (umask 022 && mkdir -p "$$(dirname "$(2)")") && mv -f "$(root)/bin/.tagmq-draft" "$(2)"

install-built:
	install -D -m 755 "$(program)" "$(root)/bin/tagmq"
	@$(call place,"$(program)" print-plugin,$(plugin))
	@$(call place,"$(program)" print-manual,$(page))
	@$(call place,"$(program)" completions bash,$(for_bash))
	@$(call place,"$(program)" completions zsh,$(for_zsh))
	@$(call place,"$(program)" completions fish,$(for_fish))
	@$(call place,packaging/print-module "$(prefix)",$(module))

uninstall:
	rm -f "$(root)/bin/tagmq" "$(plugin)" "$(page)" "$(for_bash)" "$(for_zsh)" "$(for_fish)" "$(module)"
	for folder in "$(root)/lib/tagmq" "$(root)/share/modulefiles/tagmq"; do \
	    [ ! -d "$$folder" ] || rmdir --ignore-fail-on-non-empty "$$folder"; \
	done

deb: build
	rm -rf "$(packages)"
	$(MAKE) --no-print-directory install-built DESTDIR="$(packages)/root" PREFIX=/usr
	packaging/build-deb "$(packages)/root" "$(packages)"
	rm -rf "$(packages)/root"

wheel: build-tools
	[ -x "$(maturin)/bin/maturin" ] || { python3 -m venv "$(maturin)" && \
	    "$(maturin)/bin/pip" install --quiet --disable-pip-version-check maturin==1.9.6; }
	rm -rf "$(CARGO_TARGET_DIR)/wheels"
	"$(maturin)/bin/maturin" build $(quickly) -- $(lightly)

clean:
	cargo clean

build-tools test-tools long-tools:
	@scripts/set-up $(@:-tools=)
