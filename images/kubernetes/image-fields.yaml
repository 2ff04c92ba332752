# Lets an overlay's `images` rename the image that sandboxes take the guest from, with the service's own.
images:
  - kind: Deployment
    path: spec/template/metadata/annotations/berth.guest-image
