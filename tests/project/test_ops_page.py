from scripts import ops_page


def test_the_page_is_current():
    written = ops_page.PAGE.read_text(encoding="utf-8")
    assert written == ops_page.page(), "run: python scripts/ops_page.py"
