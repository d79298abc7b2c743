from pnp_sv.sensor.correction import CorrectedImage, correct_image

Reading, read = CorrectedImage, correct_image  # TRANSITION
