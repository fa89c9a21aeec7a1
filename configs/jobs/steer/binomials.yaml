# Which of Pythia-160m's concepts make it prefer "salt and pepper" to "pepper and salt"?
output: runs/binomials
sae: znhoughton/binomial-abspref-saes:pythia-160m#blocks.8.hook_resid_pre
model: EleutherAI/pythia-160m
pairs: chiscope:binomials
prefix: "It is about "
