"""The report page in a real browser."""

import os

import pytest
from browser import start_browser
from report_builders import (
    LLAMA,
    LLAMA_BATCH,
    LLAMA_COMPILED,
    MISTRAL,
    case,
    cell,
    environment,
    many_cases,
    write_report,
)

from vllm_conformance.cli.reports import gate
from vllm_conformance.session.views import write_views


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, directory, fragment=""):
        self.driver.get((directory / "report.html").as_uri() + fragment)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def one(self, selector):
        return self.wait(lambda: self.all(selector))[0]

    def texts(self, selector):
        return [each.text for each in self.all(selector)]

    def wait(self, condition):
        from selenium.webdriver.support.wait import WebDriverWait

        return WebDriverWait(self.driver, 20, poll_frequency=0.05).until(lambda _: condition())


@pytest.fixture(scope="module")
def driver():
    if not (browser := start_browser()):
        refuse = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        refuse("needs the selenium package, and chromium and chromedriver on PATH")
    with browser:
        yield browser


@pytest.fixture
def page(driver):
    yield Page(driver)
    # Script errors, and anything that the page's policy stopped it from loading, land here.
    assert driver.get_log("browser") == []


def plotted(values, limit=0.1):
    return {"x": "position", "y": "logprob error", "limit": limit, "values": values}


def test_the_matrix_opens_into_a_case(page, tmp_path):
    failing = case(LLAMA_COMPILED, "fail", plot=plotted([0.01, 0.3, None, 0.2]), log="logs/llama.log")
    cases = [case(LLAMA), failing, case(MISTRAL, "fail", known=True, reason="rounds early")]
    plan = [LLAMA_BATCH, *(each["id"] for each in cases)]
    write_report(tmp_path / "run", cases, plan=plan, extra=[cell("cpu/llama/compile/bfloat16", boot=53)])
    gate([tmp_path / "run"], output=tmp_path / "merged")
    page.open(tmp_path / "merged")

    assert page.texts(".answer strong") == ["May not ship:"]
    assert page.texts(".matrix a") == ["? 1/2", "✕ 0/1", "! 0/1"]
    page.one(".matrix a.unexpected").click()
    page.one("#timings summary").click()
    assert "boot 53 s" in page.one("#timings").text
    assert page.texts(".case .name") == ["bfloat16/parity.logprobs"]

    page.one(".case summary").click()
    assert page.one(".message").text == failing["message"]
    assert page.one(".command").text == failing["reproduce"]
    assert page.one(".log").get_attribute("href") == (tmp_path / "run/logs/llama.log").as_uri()
    limit = float(page.one(".plot .limit").get_attribute("y1"))
    assert [float(each.get_attribute("cy")) < limit for each in page.all(".plot .over")] == [True, True]
    assert len(page.all(".plot .not-finite")) == 1


@pytest.mark.parametrize(
    "plot", [plotted([]), plotted([0.0], 0.0), plotted([None]), plotted([0, 1e-9, 1e30]), plotted([1], None)]
)
def test_a_link_opens_its_case_with_any_plot(page, tmp_path, plot):
    write_views(write_report(tmp_path, [case(MISTRAL), case(LLAMA, "fail", plot=plot)]))
    page.open(tmp_path, f"#{LLAMA}")
    drawn = page.one(".plot").get_attribute("outerHTML")
    assert "NaN" not in drawn and "Infinity" not in drawn


def test_report_text_is_only_ever_text(page, tmp_path):
    markup = "</script><!--<img src=x onerror=document.title=1><b>$data"
    fields = dict.fromkeys(("message", "reason", "problem", "reproduce"), markup)
    plot = {**plotted([1]), "x": markup, "y": markup}
    odd = case("cpu/<b> 50% a+b&c#/eager/x/y", "fail", link="javascript:void(0)", plot=plot, **fields)
    write_views(write_report(tmp_path, [odd], build={"vllm": markup}))
    page.open(tmp_path)
    page.one(".matrix a").click()
    page.one(".matrix a[aria-current=true]")
    page.one(".case summary").click()
    assert page.one(".message").text == markup
    assert page.all("img, b, a[href^=javascript]") == []
    assert page.driver.title == "vLLM conformance"


def test_five_thousand_cases_can_be_paged_and_filtered(page, tmp_path):
    write_views(write_report(tmp_path, list(many_cases(5000))))
    page.open(tmp_path)
    assert page.one("#count").text == "5,000 cases"
    assert len(page.all("*")) < 2000
    page.one("#more").click()
    assert len(page.all(".case")) == 200
    page.one("#search").send_keys("MODEL49/ stock")
    assert page.one("#count").text == "25 cases"
    page.one("#search").clear()
    page.one("#standing option[value=known]").click()
    assert page.one("#count").text == "100 cases"
    assert not page.one("#more").is_displayed()


def test_without_scripts_the_matrix_is_there_as_text(page, tmp_path):
    write_views(write_report(tmp_path, [case(LLAMA)]))
    page.driver.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
    try:
        page.open(tmp_path)
        assert "pass 1/1" in page.one("#plain").text
    finally:
        page.driver.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})


def test_a_report_that_is_red_all_over_makes_a_small_page_that_lists_every_case(page, tmp_path):
    message = "The engine raised IndexError.\n" + "  | a line of its log\n" * 150
    cases = [each | {"status": "crash", "known": False, "message": message} for each in many_cases(12_000)]
    write_report(tmp_path, [*cases, case(LLAMA, "fail", message="A rare cause.\nIts details.")])
    write_views(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 10e6
    page.open(tmp_path)
    assert page.one("#count").text == "12,001 cases"
    page.open(tmp_path, f"#{LLAMA}")
    assert "Its details." in page.one(".message").text


def test_the_causes_follow_the_verdict_and_a_fault_of_vllm_leaves_its_cell_green(page, tmp_path):
    crash = {"clause": "It raised.", "place": "attn.py in run", "frame": "acme/attn.py:3 in run"}
    crashed = [case(each, "crash", **crash) for each in (LLAMA, LLAMA_BATCH)]
    upstream = case(MISTRAL, "fail", known=True, shipped=True, reason="rounds early", clause="It differs.")
    write_report(tmp_path / "run", [*crashed, upstream], environments=[environment() | {"plugin_packages": ["acme"]}])
    gate([tmp_path / "run"], output=tmp_path / "merged")
    page.open(tmp_path / "merged")

    assert page.one(".answer").text.startswith("May not ship: 1 new cause in 2 cases (1 the backend's)")
    [cause] = page.all(".cause")
    assert "llama: the engine crashes at attn.py in run" in cause.text
    assert page.one(".answer").location["y"] < cause.location["y"] < page.one(".matrix").location["y"]
    assert page.texts(".matrix a.pass") == ["✓ 0/1"]
    page.one(".cause a").click()
    assert page.one(".message").text == crashed[0]["message"]
