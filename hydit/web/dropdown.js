// If an open Dropdown gets fewer choices, Gradio 6.34 throws while it renders, and the page never changes again.
// So the list is closed just before an answer with choices is applied, and is opened again afterwards.
{
    const REOPEN_MS = 100
    const parse = Response.prototype.json
    const openDropdown = () => document.querySelector('[role=combobox][aria-expanded=true]')

    Response.prototype.json = async function () {
        const answer = await parse.call(this)
        const hasChoices = Array.isArray(answer?.data) && answer.data.some(update => update?.choices)
        const dropdown = hasChoices && openDropdown()
        if (!dropdown) return answer
        while (openDropdown()) {
            openDropdown().dispatchEvent(new KeyboardEvent('keydown', {key: 'Escape', bubbles: true}))
            await new Promise(resolve => setTimeout(resolve))
        }
        setTimeout(() => dropdown === document.activeElement && dropdown.dispatchEvent(new Event('focus')), REOPEN_MS)
        return answer
    }
}
