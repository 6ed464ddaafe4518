import pytest

from tests.simulation.stories import FOLDER, STORIES


@pytest.mark.parametrize("story", STORIES)
def test_a_story_goes_as_its_transcript_says(story):
    assert str(story().transcript) == (FOLDER / f"{story.__name__}.txt").read_text()
