"""What the page says, in each language and on a small dark screen."""

import re
from pathlib import Path

import pytest
from adapter_files import photo
from browser import choose, generate, number, unfold, upload
from PIL import Image
from playwright.sync_api import expect
from support import pixels


def contrast(page, selector):
    def luminance(colour):
        channels = [int(level) / 255 for level in re.findall(r"\d+", colour)[:3]]
        linear = [level / 12.92 if level <= 0.04045 else ((level + 0.055) / 1.055) ** 2.4 for level in channels]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    text = luminance(page.locator(selector).first.evaluate("element => getComputedStyle(element).color"))
    ground = luminance(page.evaluate("getComputedStyle(document.querySelector('gradio-app')).backgroundColor"))
    return max(text, ground) / min(text, ground)


@pytest.mark.slow
def test_in_chinese_on_a_dark_phone(start_site, visit, tmp_path):
    site = start_site("zh")
    page = visit(site, steps=10, viewport={"width": 360, "height": 720}, color_scheme="dark", locale="en-US")
    status = page.locator("#status")
    assert page.locator("#examples").bounding_box()["y"] < 500
    page.get_by_role("button", name="黑色背景上的黄色星形").click()
    expect(page.locator("#prompt textarea")).to_have_value("黑色背景上的黄色星形")
    page.locator("#prompt textarea").press_sequentially("猫")
    assert pixels(Image.open(generate(page, site)))[3, 3].max() < 80
    expect(status).to_contain_text("完成。")
    expect(status).to_contain_text("它不认识：猫")
    expect(status).to_contain_text("颜色：red")
    assert contrast(page, "#status .warning") > 7
    assert page.locator("#gallery .caption").evaluate("caption => caption.scrollWidth <= caption.clientWidth")
    expect(page.locator("#restore")).not_to_contain_text("Drop")
    assert page.evaluate("document.body.classList.contains('dark') && document.documentElement.scrollWidth <= 360")
    done_colour = page.locator("#status p").first.evaluate("element => getComputedStyle(element).color")

    number(page, "高度").fill("300")
    page.click("#generate")
    expect(status).to_contain_text("高度为 300，不是 16 的倍数，请改为 288 或 304")
    expect(page.locator("#status .fault")).not_to_have_css("color", done_colour)
    assert contrast(page, "#status .fault") > 7
    number(page, "高度").fill("256")
    page.get_by_label("种子").fill("-5")
    page.click("#generate")
    expect(status).to_contain_text("种子不能是 -5，请输入 -1 到 4294967295 之间的整数")
    page.get_by_label("种子").fill("5")
    photo().save(tmp_path / "photo.png")
    unfold(page, "ControlNet")
    upload(page, "control", tmp_path / "photo.png")
    expect(page.locator("#control img")).to_be_visible()
    page.click("#generate")
    expect(status).to_contain_text("中没有 canny ControlNet")

    page.locator("#control").get_by_role("button", name="移除").click()
    unfold(page, "局部重绘")
    Path("notes.png").write_text("not a picture")
    upload(page, "mask", "notes.png")
    expect(page.locator("#mask")).to_contain_text("不是 hydit 能读取的图片")
    upload(page, "mask", tmp_path / "photo.png")
    expect(page.locator("#mask")).to_contain_text("撤销")
    assert not re.search("[A-Za-z]{3}", page.locator("#mask").inner_text())
    page.locator("#mask").get_by_role("button", name="移除").click()
    weights = next(Path("ckpts/t2i/lora/one").glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-100])
    unfold(page, "LoRA 模型")
    choose(page, "第 1 个 LoRA", "one")
    page.click("#generate")
    expect(status).to_contain_text("不完整")
    assert str(tmp_path) not in status.inner_text()

    page.get_by_role("tab", name="系统").click()
    expect(page.locator("#engines")).to_contain_text("尚未构建任何引擎。")
    expect(page.locator("#findings")).to_contain_text("只会画图形")
    assert not re.search(r"\b(the|a|is|in|with|only)\b", page.locator("#findings").inner_text())


def test_a_bad_upload_is_named_without_the_servers_paths(start_site, visit):
    page = visit(start_site())
    Path("notes.png").write_text("not a picture")
    Image.new("1", (20_000, 20_000)).save("huge.png")
    for fold, box in (("Image to image", "image"), ("Inpainting", "mask")):
        unfold(page, fold)
        for file, cause in (("notes.png", "is not a picture that hydit"), ("huge.png", "is empty or past the limit")):
            upload(page, box, file)
            expect(page.locator(f"#{box}")).to_contain_text(f"the picture, {file}, {cause}")
            expect(page.locator(f"#{box} img")).to_have_count(0)
    assert contrast(page, "#image .fault") > 4.5
    assert contrast(page, "#heading p") > 4.5
    expect(page.locator(".toast-body")).to_have_count(0)
