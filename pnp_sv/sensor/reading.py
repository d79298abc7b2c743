from pnp_sv.sensor.correction import CorrectedImage, correct_image

Reading = CorrectedImage  # TRANSITION
read = correct_image  # TRANSITION
