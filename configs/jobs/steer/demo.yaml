# The ordering experiment with the bundled SAE. It takes a few minutes on two cores.
output: runs/demo-steer
sae: chiscope:smollm2-135m-l12
pairs: chiscope:binomials
prefix: "It is about "
top: 6
steered: 2
controls: 2
strengths: [-0.5, -0.2, 0.2, 0.5]
