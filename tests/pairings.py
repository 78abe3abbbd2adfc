"""Selects the stores and layouts that a test runs on, and the cases that are encrypted.

Most behaviour is independent of the store and the layout, so `make test` runs only some of the four pairings:

- A test with no other parameter runs on the first two of PAIRINGS, which cover both stores and both layouts.
  With the mark `single_pairing`, it runs on the first only.
- A test with other parameters runs each case once: case 0 on PAIRINGS[0], case 1 on PAIRINGS[1], and so on in a cycle.
- A test with the mark `all_pairings` runs on all four.
- A test with the mark `default_cases(*ids)` runs exactly those cases.
- Of the tests with the mark `also_as_node`, every NODE_SAMPLE_INTERVAL-th runs one case as a node too.

`make test-all` runs every case on every pairing.

A test with the mark `alternate_encryption` has every second case encrypted. The first such test of a file starts
with case 1, the next with case 0, and so on, so that each pairing is tested both with and without encryption.
"""

from collections import Counter, defaultdict

PAIRINGS = ["local_client-whole", "drive_client-parts", "local_client-parts", "drive_client-whole"]
PARTS_PAIRINGS = ["local_client-parts", "drive_client-parts"]
DEFAULT_PAIRING_COUNT = 2
NODE_SAMPLE_INTERVAL = 4


def find_deselected_items(items):
    """Return the collected `items` that `make test` does not run."""
    node_items = [item for item in items if _is_node_case(item)]
    node_tests = list(_group_by_test(node_items))
    sampled_items = [test_items[0] for test_items in node_tests[::NODE_SAMPLE_INTERVAL]]
    deselected_items = [item for item in node_items if item not in sampled_items]
    for test_items in _group_by_test(item for item in items if not _is_node_case(item)):
        selected_items = _select_items(test_items)
        deselected_items.extend(item for item in test_items if item not in selected_items)
    return deselected_items


def find_whole_layout_node_items(items):
    """Return the `items` that would run a node with the whole layout. A node always writes parts."""
    whole_layout_items = set()
    for item in filter(_is_node_case, items):
        layout = _get_pairing(item) or item.callspec.params.get("layout_client", "")
        if layout.endswith("whole"):
            whole_layout_items.add(item)
    return whole_layout_items


def find_encrypted_items(items):
    """Return the `items` that the mark `alternate_encryption` selects for encryption."""
    marked_items = [item for item in items if item.get_closest_marker("alternate_encryption")]
    test_counts = Counter()
    encrypted_items = []
    for test_items in _group_by_test(marked_items):
        path = test_items[0].path
        test_counts[path] += 1
        start_index = test_counts[path] % 2 if len(test_items) > 1 else 0
        encrypted_items.extend(test_items[start_index::2])
    return encrypted_items


def _group_by_test(items):
    groups = defaultdict(list)
    for item in items:
        groups[item.path, item.originalname].append(item)
    return groups.values()


def _select_items(test_items):
    """Return the items of one test function that run by default."""
    first_item = test_items[0]
    if mark := first_item.get_closest_marker("default_cases"):
        listed_items = [item for item in test_items if item.callspec.id in mark.args]
        return listed_items or test_items  # If none is listed, the command line selected the others.
    if not _get_pairing(first_item) or first_item.get_closest_marker("all_pairings"):
        return test_items

    cases = _group_by_case(test_items)
    if len(cases) == 1 and not first_item.get_closest_marker("single_pairing"):
        return cases[0][:DEFAULT_PAIRING_COUNT]
    return [case_items[index % len(case_items)] for index, case_items in enumerate(cases)]


def _group_by_case(test_items):
    """Return one list for each combination of the other parameters, with its items in the order of PAIRINGS."""
    cases = defaultdict(list)
    for item in test_items:
        case_id = item.callspec.id.replace(_get_pairing(item), "")
        cases[case_id].append(item)
    for case_items in cases.values():
        case_items.sort(key=lambda item: PAIRINGS.index(_get_pairing(item)))
    return list(cases.values())


def _is_node_case(item):
    return hasattr(item, "callspec") and item.callspec.params.get("client_node") is not None


def _get_pairing(item):
    if not hasattr(item, "callspec"):
        return None
    return item.callspec.params.get("pairing")
