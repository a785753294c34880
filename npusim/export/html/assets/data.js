// What npusim wrote into the page.

export const report = JSON.parse(document.getElementById("data").textContent);
