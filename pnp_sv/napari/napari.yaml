name: pnp-sv
display_name: pnp-sv
contributions:
  commands:
    - id: pnp-sv.deblur
      title: Deblur
      python_name: pnp_sv.napari.widget:Deblur
    - id: pnp-sv.read
      title: Read an image with its optics
      python_name: pnp_sv.napari.layers:reader
  widgets:
    - command: pnp-sv.deblur
      display_name: Deblur
  readers:
    - command: pnp-sv.read
      accepts_directories: true
      filename_patterns:
        ["*.tif", "*.tiff", "*.zarr", "*.nd2", "*.czi", "*.lif", "*.xisf", "*.dng",
         "*.fits", "*.fit", "*.fts", "*.fits.fz", "*.fits.gz"]
