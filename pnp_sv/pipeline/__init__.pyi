from .lazy import reconstruct_blocks as reconstruct_blocks
from .operators import OperatorSource as OperatorSource
from .planes import blur_image as blur_image
from .planes import deblur_image as deblur_image
from .report import write_report as write_report
