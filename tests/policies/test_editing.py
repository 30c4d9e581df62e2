"""An edit changes the values asked for and keeps every other comment, however the file is laid out."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_policies.editing import editing

LAYOUTS = [
    "# top\nitems: [a, b, c]  # beside\nmark: {key: k}\n# end\n",
    "items:  # top\n- a\n# beside\n- b\n- c\n# end\nmark:\n  key: k",
    "mark:\n    key: 'k'  # top\nitems:\n    - a\n    -\n      b\n    # beside\n    - \"c\"\n\n# end",
    "---\nitems: [  # top\n  a,  # beside\n  b,\n  c\n]\nmark: {key: k,}  # end\n...\n",
    "{items: [a, b, c],  # top\n # beside\n mark: {key: k}}  # end",
    "  items: &all  # top\n    - a\n    - b\n    - c\n  # beside\n  mark: &m {key: k}  # end\n  x: *m\n  z: *all\n",
    "base: &m  # top\n  key: k\n# beside\nmark:\n  <<: *m\nitems: [a, b, c]  # end é\n",
]


@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    kept=st.sets(st.sampled_from("abc")),
    added=st.lists(st.sampled_from(["off", "x: y", {"name": "1", "tenants": ["no"]}]), max_size=2),
    rekey=st.booleans(),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_an_edit_keeps_comments_line_ends_and_encoding(tmp_path_factory, layout, kept, added, rekey, newline, encoding):
    path = tmp_path_factory.getbasetemp() / "edited.yaml"
    path.write_bytes(layout.replace("\n", newline).encode(encoding))
    change = {"items": sorted(kept) + added} | ({"mark": {"key": "new", "more": 1}, "extra": ["k"]} if rekey else {})
    with editing(path) as fields:
        fields.update(change)
    text = path.read_bytes().decode(encoding)
    assert yaml.safe_load(text) == yaml.safe_load(layout) | change
    assert all(comment in text for comment in ("# top", "# beside", "# end"))
    assert text.count("\n") == text.count(newline)


def test_a_new_list_has_a_line_for_each_entry_and_leaves_a_commented_field_in_its_place(tmp_path):
    before = "backends:\n  - url: a\n    # api_key_file: b\n"
    (path := tmp_path / "settings.yaml").write_text(before)
    for name in ("legal", "press"):
        with editing(path) as fields:
            fields.setdefault("auditors", []).append({"name": name})
    assert path.read_text() == before + "auditors:\n  - {name: legal}\n  - {name: press}\n"
