"""Any number of teachers in a fixed amount of memory."""

from posttrain.teachers.config import TeacherConfig
from posttrain.teachers.counters import Counters
from posttrain.teachers.pool import TeacherPool
from posttrain.teachers.weights import TeacherError

__all__ = ["Counters", "TeacherConfig", "TeacherError", "TeacherPool"]
