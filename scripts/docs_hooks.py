"""Lets MkDocs show pages that are written to be read in a clone, and docstrings that are written for help()."""

import re
import textwrap

import griffe


def on_page_markdown(markdown, **_):
    """The site holds only docs/, so a link out of it becomes its text. Most keys on a fence are for the tests."""
    markdown = re.sub(r"\[([^\]]*)\]\(\.\./[^)]*\)", r"\1", markdown)
    return re.sub(r'^(```\w+.*?) (?:ranks|from|test)="[^"]*"', r"\1", markdown, flags=re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """An example ends its docstring. Without a fence, Markdown would take `>>>` for a quotation."""
        if obj.docstring and (found := re.search(r"^(?:Example:+\n+|(?=>>>))", obj.docstring.value, re.MULTILINE)):
            text, example = obj.docstring.value[: found.start()], obj.docstring.value[found.end() :]
            obj.docstring.value = f"{text}```python\n{textwrap.dedent(example)}\n```"

    def on_class_members(self, *, cls, **_):
        """An assignment in a constructor would hide the inherited property that it sets, and so its docstring."""
        for name in [name for name, member in cls.members.items() if member.is_attribute and not member.docstring]:
            cls.del_member(name)
