trainer:
  max_epochs: 1
  devices: 1
  callbacks:
    - class_path: lightning_gradwatch.GradWatch
      init_args:
        strict: [no_grad, nonfinite_grad]
        ignore: ["dead_units:encoder"]
        detail: parameter
