from tilec.language.reference import PAGE, entries, render


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "run `python -m tilec.language.reference`"


def test_every_public_name_has_a_docstring():
    assert [name for name, value in entries().items() if not value.__doc__] == []
