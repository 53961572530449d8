"""What this installation would build today, against which a stored plan is fresh or stale."""

from contextlib import suppress

from hydit.backends.tensorrt.library import load_library
from hydit.backends.tensorrt.store import Store
from hydit.errors import HyditError
from hydit.host.sources import source_digest

READY = "ready"
NEWER = "newer: a later hydit built it"


def graph_digest() -> str:
    """Of all the code that exports and builds. Hashing it, and not the exported graph, spares every start an export."""
    return source_digest("hydit.backends.tensorrt.worker")


def status(store: Store, name: str) -> str:
    """READY, or why the engine would not be used."""
    if store.is_newer(name):
        return NEWER
    damage = store.damage(name)
    if damage:
        return f"damaged: {damage}"
    recipe = store.manifest(name).recipe
    if recipe.graph != graph_digest():
        return "stale: another version of hydit built it"
    with suppress(HyditError):  # With no TensorRT here, there is nothing to compare with.
        library = load_library()
        if (recipe.library, recipe.platform) != (library.title, library.platform):
            return f"stale: {recipe.library} on {recipe.platform} built it"
    return READY


def summary(store: Store, name: str) -> str:
    if store.damage(name):
        return f"{name:36} {status(store, name)}"
    manifest = store.manifest(name)
    recipe = manifest.recipe
    return f"{name:36} {manifest.size / 1e6:4.1f} MB  {recipe.library}  {recipe.profiles}  {status(store, name)}"
