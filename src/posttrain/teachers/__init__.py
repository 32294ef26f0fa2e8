"""Any number of teachers in a fixed amount of memory."""

from posttrain.teachers.config import Counters, TeacherConfig
from posttrain.teachers.pool import TeacherPool
from posttrain.teachers.teacher import TeacherError

__all__ = ["Counters", "TeacherConfig", "TeacherError", "TeacherPool"]
