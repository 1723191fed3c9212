from pathlib import Path

import pytest
from surroundings import however_saved, notices, write, write_skill

from turnwheel.testing import call


@pytest.fixture
def place(work):
    return work / ".agents/skills"


async def test_skills_are_found_in_each_place_and_only_listed(opening, work):
    (work / ".git").mkdir()
    (near := work / "a/b").mkdir(parents=True)
    places = [
        base / name / "skills" for base in (near, work / "a", work, Path.home()) for name in (".agents", ".claude")
    ]
    for number, place in enumerate(places):
        write_skill(place, f"s{number}", "THE-BODY")
    request, _ = await opening(workspace=near)
    assert all(f"- s{number}: About s{number}." in request.text for number in range(8))
    assert "THE-BODY" not in request.text


async def test_with_no_skills_there_is_no_tool(opening):
    assert "skill" not in (await opening())[0].tools


async def test_the_projects_skill_wins_and_its_use_is_logged_and_trusted(run, place):
    write_skill(Path.home() / ".claude/skills", "tea", "FROM-HOME")
    write_skill(place, "tea", "FROM-PROJECT")
    loaded, unknown = await run([call("skill", name="tea"), call("skill", name="coffee")])
    assert loaded.output.endswith("FROM-PROJECT")
    assert (loaded.fence, loaded.details) == (None, {"skill": "tea"})
    assert (unknown.is_error, unknown.output) == (True, "There is no skill 'coffee'. There are: tea.")


async def test_a_skills_own_files_can_be_read_and_no_others(run, tmp_path):
    folder = write_skill(Path.home() / ".agents/skills", "tea").parent
    write(folder / "references/kinds.md", "Oolong.")
    (folder / "link").symlink_to(secret := write(tmp_path / "secret", "PRIVATE"))
    files = ("references/kinds.md", "link", str(secret), "../../../../secret", "references", "a\0b")
    own, *others = await run([call("skill", name="tea", file=file) for file in files])
    assert own.output == "Oolong."
    assert all(each.is_error and "PRIVATE" not in each.output for each in others)


@however_saved
async def test_a_skill_reads_the_same_however_it_was_saved(provider, run, place, saved):
    write(place / "thé/SKILL.md", saved("---\nname: thé\ndescription: Du thé.\n---\nOne.\nTwo.\n"))
    (loaded,) = await run(call("skill", name="thé"))
    assert loaded.output.endswith(":\n\nOne.\nTwo.")
    assert "- thé: Du thé." in provider.requests[0].text


@pytest.mark.parametrize(
    "header",
    [
        "description: Use when: it rains",
        'name: tea\ndescription: "Use when: it rains"',
        "description: >-\n  Use when:\n\n  it rains\nlicense: MIT",
        "description:\n  'Use when:\n  it rains'",
        "description: Use when: it rains\nargument-hint: [a] [b]\nmetadata:\n  name: other\nallowed-tools:\n- Read",
    ],
)
async def test_headers_as_people_write_them(opening, place, header):
    write(place / "tea/SKILL.md", f"---\n{header}\n---\nBody.")
    assert "- tea: Use when: it rains\n" in (await opening())[0].text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Just text.", "line 1: a skill starts with"),
        ("", "line 1: a skill starts with"),
        ("---\nname: bad\n---\n", "line 2: the skill needs a `description`"),
        ("---\nname: bad\ndescription: [unclosed\n---\n", "line 3: `description` is not valid YAML"),
        ("---\nname: bad\ndescription: [a, b]\n---\n", "line 3: `description` must be text"),
        ("---\ndescription: One.\ndescription: Two.\n---\n", "line 3: `description` is given twice"),
        ("---\ndescription: One.\nname: <b>\n---\n", "line 3: `name` is up to 64"),
        (b"---\ndescription: caf\xe9\n---\n", "line 2 is not UTF-8"),
    ],
)
async def test_a_faulty_skill_costs_only_itself(opening, place, content, cause):
    write_skill(place, "tea")
    path = write(place / "bad/SKILL.md", content)
    request, events = await opening()
    (notice,) = notices(events, "bad_skill")
    assert str(path) in notice
    assert cause in notice
    assert "- tea:" in request.text


async def test_a_skill_for_the_user_alone_is_not_offered(opening, place):
    write(place / "ship/SKILL.md", "---\ndescription: Ships it.\ndisable-model-invocation: true\n---\n")
    assert "Ships it." not in (await opening())[0].text


async def test_a_link_may_not_lead_out_of_the_project_but_may_out_of_home(opening, place, tmp_path):
    for name, linked_from in (("theirs", place), ("mine", Path.home() / ".claude/skills")):
        linked_from.mkdir(parents=True)
        (linked_from / name).symlink_to(write_skill(tmp_path / "shelf", name).parent)
    request, events = await opening()
    assert ("- mine:" in request.text, "- theirs:" in request.text) == (True, False)
    assert "leads outside" in notices(events, "bad_skill")[0]


async def test_the_listing_is_bounded(opening, place):
    for number in range(210):
        write(place / f"s{number}/SKILL.md", f"---\ndescription: {'word ' * 60}\n---\n")
    request, events = await opening()
    assert (len(request.text) < 32_000, request.text.count(": word word")) == (True, 200)
    assert notices(events, "many_skills") == ["Only the first 200 of 210 skills are offered."]
