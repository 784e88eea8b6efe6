# The fixture plugin's checks are for the suite to run, and each rehearsal needs a stack of its own.
collect_ignore = ["vendor", "rehearsal", "stacks"]
# These boot engines. Started first, they leave the quick files to fill the end of a run on two workers.
SLOWEST_FIRST = (
    "planted_faults",
    "end_to_end",
    "endpoint",
    "supervision",
    "release_flow",
    "vendor_plugin",
    "caches",
    "census",
    "long_models",
    "releases",
    "score_cache",
    "recipes",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "long: left to `tox -e long-tests`, so that `tox -e tests` stays short")


def pytest_collection_modifyitems(items):
    rank = {f"test_{name}": index for index, name in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))
