from .blocks.lazy import reconstruct_blocks as reconstruct_blocks
from .operators import OperatorSource as OperatorSource
from .report import write_report as write_report
from .restore import deblur_image as deblur_image
from .settings import BlurSettings as BlurSettings
from .simulate import blur_image as blur_image
