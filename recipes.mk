# The bundled weights, each by one command:
#   make -f recipes.mk PICTURES=pictures/ trained/gray.safetensors
# docs/denoiser.md lists the pictures. A run that is interrupted resumes.

DENOISER = pnp-sv train denoiser $(PICTURES) -o $@ $(addprefix --start ,$^)
PLAIN = $(DENOISER) --batch 64 --patch 128

trained/gray-1.safetensors:
	$(PLAIN) --steps 3000 --learning-rate 3e-3
trained/gray.safetensors: trained/gray-1.safetensors
	$(PLAIN) --steps 4809 --learning-rate 1.2e-3 --seed 2 --untie

trained/colour-1.safetensors:
	$(PLAIN) --steps 3000 --learning-rate 3e-3 --channels 3 --widths 64 80 96
trained/colour-2.safetensors: trained/colour-1.safetensors
	$(PLAIN) --steps 6259 --learning-rate 1.5e-3 --seed 1 --channels 3 --untie
trained/colour.safetensors: trained/colour-2.safetensors
	$(PLAIN) --steps 8933 --learning-rate 1e-3 --seed 2 --channels 3

trained/unrolled-gray-1.safetensors: trained/gray-1.safetensors
	$(DENOISER) --unrolled --batch 48 --patch 96 --steps 3722 --learning-rate 1.2e-3 --seed 2 --untie
trained/unrolled-gray.safetensors: trained/unrolled-gray-1.safetensors
	$(DENOISER) --unrolled --batch 8 --patch 77 --steps 3000 --learning-rate 1e-4 --seed 3

trained/unrolled-colour-1.safetensors: trained/colour-2.safetensors
	$(DENOISER) --unrolled --batch 32 --patch 96 --steps 3557 --learning-rate 8e-4 --seed 2 --channels 3
trained/unrolled-colour.safetensors: trained/unrolled-colour-1.safetensors
	$(DENOISER) --unrolled --batch 4 --patch 76 --steps 3500 --learning-rate 2e-4 --seed 3 --channels 3

trained/volume.safetensors:
	pnp-sv train volumes $(PICTURES) -o $@ --batch 32 --steps 6348 --learning-rate 2e-3

trained/shivanet-thesis-f5.safetensors:
	pnp-sv train shivanet $(PICTURES) -o $@ --problem thesis-f5 --batch 8 --steps 4479 --learning-rate 4e-3
