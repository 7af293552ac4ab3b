from contextlib import ExitStack

import pytest

from viewing import LAPTOP, Tab, serving


@pytest.fixture(scope="module")
def served(host):
    with serving(*host.where(), "--no-open") as url:
        yield url


@pytest.fixture(scope="session")
def exported(host, tmp_path_factory):
    return host.export("html", tmp_path_factory.mktemp("page") / "page.html").as_uri()


@pytest.fixture
def opened(browser):
    """Opens URLs. A complaint, or a request for anything from elsewhere, fails the test."""
    complaints = []

    def opened(url, **options):
        is_file = url.startswith("file:")
        options = {"viewport": LAPTOP, "timezone_id": "UTC", "offline": is_file} | options
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        page, home = stack.enter_context(context).new_page(), url.partition("?")[0]
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda r: r.url.startswith(home) or complaints.append(r.url))
        return Tab(page, url)

    with ExitStack() as stack:
        yield opened
    assert not complaints


@pytest.fixture(params=["served", "exported"])
def tab(request, opened):
    return opened(request.getfixturevalue(request.param))


@pytest.fixture
def served_tab(opened, served):
    return opened(served)
