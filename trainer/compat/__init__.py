"""Every private name of Lightning and torchmetrics that instep touches. Contract tests pin them."""
