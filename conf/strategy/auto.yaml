# `single` on one device, `ddp` on several.
{}
