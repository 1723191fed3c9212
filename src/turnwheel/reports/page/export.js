// The exported page, whose events are inside it.

const stored = JSON.parse(document.getElementById("session").textContent);
const timeline = new Timeline(document.getElementById("timeline"), { imageUrl: (image) => stored.images[image.blob] });
document.title = document.querySelector("h1").textContent = visible(stored.title);
document.querySelector("header p").textContent = visible(`Turnwheel session ${stored.id}`);
for (const event of stored.events) timeline.add(event);
