import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxconcepts.layers import one_hot


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint32, np.int64])
def test_any_integer_type_marks_one_class(dtype):
    labels = np.array([[3, 0], [127, 44]], dtype)
    assert_array_equal(one_hot(labels, 300), np.eye(300)[labels])


def test_label_out_of_range_spoils_its_row_alone():
    assert_array_equal(one_hot([-1, 1, 2], 2), [[np.nan, np.nan], [0, 1], [np.nan, np.nan]])


def test_labels_must_be_integers():
    with pytest.raises(ValueError, match="labels must be integers"):
        one_hot([1.0], 2)
