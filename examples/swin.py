"""A one-pass roll in a Swin encoder. The outputs do not change."""

import torch
from transformers import SwinModel

import mindsd_kit

model = SwinModel.from_pretrained("microsoft/swin-tiny-patch4-window7-224").eval()
handle = mindsd_kit.patch(model)
with torch.inference_mode():
    features = model(torch.randn(2, 3, 224, 224)).last_hidden_state
print(features.shape, *handle.report().notes)
